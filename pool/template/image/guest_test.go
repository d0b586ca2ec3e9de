package image_test

import (
	"testing"

	"github.com/warmpool/warmpool/pool/template/image"
	"github.com/warmpool/warmpool/pool/template/image/imagetest"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func expectInGuest(t *testing.T, ref string, outputs map[string]string) {
	config := templatetest.Config(t)
	config.Image = ref
	instance := templatetest.Start(t, templatetest.Build(t, config))
	for script, want := range outputs {
		if got := templatetest.Shell(t, instance, script); got != want {
			t.Errorf("%s\ngot  %q\nwant %q", script, got, want)
		}
	}
}

func TestAGuestSeesItsImageAsUnderDocker(t *testing.T) {
	expectInGuest(t, image.ShowcaseLayout(t), map[string]string{
		`echo "$GREETING $HOME $(pwd) $(busybox id -u):$(busybox id -g)"`: "hello there /home/app /srv/app 1234:4321",
		`busybox stat -c '%u:%g %h' /noted /bin/sh; test ! -e /gone`:      "1234:7 1\n0:0 2",
		`busybox cat /shared; ! busybox cat /private 2>/dev/null`:         "by ACL",
		`/capable/grep CapEff /proc/self/status`:                          "CapEff:\t0000000000002000",
		`getxattr /noted $(busybox cat /names) | busybox grep -c " 100 "`: "24",
	})
}

func TestADistributionsProgramsRunFromItsDisk(t *testing.T) {
	expectInGuest(t, imagetest.DebianImage(t), map[string]string{
		`pwd; env | grep IMAGE_FLAVOUR`:               imagetest.WorkDir + "\n" + imagetest.Env,
		`python3 -c 'print(6 * 7)'`:                   "42",
		`stat -c '%U %a' /home/user/.profile /bin/su`: "user 644\nroot 4755",
	})
}
