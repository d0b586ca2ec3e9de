package host

import (
	"fmt"
	"path"
	"strings"
	"testing"
)

func TestAHostThatForbidsUserNamespacesIsToldTheFix(t *testing.T) {
	const root, user = 0, 1000
	ubuntu := map[string]string{"apparmor_restrict_unprivileged_userns": "1", "current": "unconfined"}
	for _, c := range []struct {
		uid   int
		files map[string]string
		want  string
	}{
		{user, nil, "<nil>"},
		{user, ubuntu, "sysctl -w kernel.apparmor_restrict_unprivileged_userns=0"},
		{root, ubuntu, "<nil>"},
		{user, map[string]string{"apparmor_restrict_unprivileged_userns": "1", "current": "warmpool (unconfined)"}, "<nil>"},
		{user, map[string]string{"unprivileged_userns_clone": "0"}, "sysctl -w kernel.unprivileged_userns_clone=1"},
		{root, map[string]string{"max_user_namespaces": "0"}, "sysctl -w user.max_user_namespaces="},
	} {
		err := checkUserNamespaces(c.uid, func(file string) string { return c.files[path.Base(file)] })
		if !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("user %d with %v: got %v, want %s", c.uid, c.files, err, c.want)
		}
	}
}
