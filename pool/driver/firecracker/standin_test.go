package firecracker

import (
	"bufio"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// The tests that need no KVM run this binary in place of the jailer and the
// VMM. It enters the jail as they do, logs every request, and runs no guest.
const (
	standInLogs = "STAND_IN_LOGS"
	// standInGreeting arrives in one write with vsock's acknowledgement.
	standInGreeting = "hello\n"
)

func TestMain(m *testing.M) {
	if logs := os.Getenv(standInLogs); logs != "" {
		fmt.Println(runStandIn(logs))
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// request is a line of a stand-in's log.
type request struct {
	Method, Path, ContentType, Body string
}

func runStandIn(logs string) error {
	flags := flag.NewFlagSet("jailer", flag.ExitOnError)
	id, program, base := flags.String("id", "", ""), flags.String("exec-file", "", ""), flags.String("chroot-base-dir", "", "")
	uid, gid := flags.Int("uid", 0, ""), flags.Int("gid", 0, "")
	flags.String("resource-limit", "", "")
	_ = flags.Parse(os.Args[1:])
	// It knows no flag that would weaken seccomp, and so fails on one.
	vmmFlags := flag.NewFlagSet("firecracker", flag.ExitOnError)
	socket := vmmFlags.String("api-sock", "", "")
	pipe := vmmFlags.String("metrics-path", "", "")
	vmmFlags.String("level", "", "")
	_ = vmmFlags.Parse(flags.Args())

	log, err := os.Create(filepath.Join(logs, *id))
	if err != nil {
		return err
	}
	root := filepath.Join(*base, filepath.Base(*program), *id, "root")
	if err := errors.Join(syscall.Mount(root, root, "", syscall.MS_BIND|syscall.MS_REC, ""), os.Chdir(root)); err != nil {
		return err
	}
	if err := syscall.PivotRoot(".", "."); err != nil {
		return err
	}
	err = errors.Join(syscall.Unmount(".", syscall.MNT_DETACH), os.Chown("/", *uid, *gid), syscall.Setgid(*gid), syscall.Setuid(*uid))
	if err != nil {
		return err
	}
	listener, err := net.Listen("unix", *socket)
	if err != nil {
		return err
	}
	metrics, err := os.OpenFile(*pipe, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	return http.Serve(listener, &standIn{log: json.NewEncoder(log), metrics: metrics})
}

type standIn struct {
	log     *json.Encoder
	disks   []*os.File
	metrics *os.File
	// config is what /vm/config answers, and what a snapshot holds.
	config struct {
		Machine json.RawMessage   `json:"machine-config"`
		Vsock   json.RawMessage   `json:"vsock"`
		Drives  []json.RawMessage `json:"drives"`
	}
}

// fields are all that the stand-in reads of any body.
type fields struct {
	Kernel   string `json:"kernel_image_path"`
	Initrd   string `json:"initrd_path"`
	Disk     string `json:"path_on_host"`
	ReadOnly bool   `json:"is_read_only"`
	Socket   string `json:"uds_path"`
	State    string `json:"snapshot_path"`
	Memory   string `json:"mem_file_path"`
	Backend  struct {
		Path string `json:"backend_path"`
	} `json:"mem_backend"`
}

func fieldsOf(body []byte) (f fields) {
	_ = json.Unmarshal(body, &f)
	return f
}

func (s *standIn) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	err = errors.Join(err, s.log.Encode(request{r.Method, r.URL.Path, r.Header.Get("Content-Type"), string(body)}), s.apply(r.URL.Path, body))
	w.Header().Set("Content-Type", "application/json")
	var answer any = s.config
	if err != nil {
		w.WriteHeader(http.StatusBadRequest)
		answer = map[string]string{"fault_message": err.Error()}
	} else if r.Method != http.MethodGet {
		w.WriteHeader(http.StatusNoContent)
		return
	}
	if err := json.NewEncoder(w).Encode(answer); err != nil {
		fmt.Println(err)
	}
}

func (s *standIn) apply(path string, body []byte) error {
	switch f := fieldsOf(body); {
	case path == "/machine-config":
		s.config.Machine = body
	case path == "/boot-source":
		return errors.Join(readable(f.Kernel), readable(f.Initrd))
	case strings.HasPrefix(path, "/drives/"):
		s.config.Drives = append(s.config.Drives, body)
	case path == "/vsock":
		s.config.Vsock = body
	case path == "/actions" && strings.Contains(string(body), "FlushMetrics"):
		_, err := s.metrics.WriteString(metricsLine(0, 0))
		return err
	case path == "/actions":
		return s.openDevices()
	case path == "/snapshot/create":
		state, err := json.Marshal(s.config)
		return errors.Join(err, os.WriteFile(f.State, state, 0), os.WriteFile(f.Memory, []byte("guest RAM"), 0))
	case path == "/snapshot/load":
		state, err := os.ReadFile(f.State)
		if err := errors.Join(err, readable(f.Backend.Path), json.Unmarshal(state, &s.config)); err != nil {
			return fmt.Errorf("the snapshot is damaged: %w", err)
		}
		return s.openDevices()
	}
	return nil
}

func metricsLine(failed, missed int) string {
	return fmt.Sprintf(`{"block_scratch":{"invalid_reqs_count":%d},"logger":{"missed_metrics_count":%d}}`+"\n", failed, missed)
}

func readable(path string) error {
	_, err := os.ReadFile(path)
	return err
}

func (s *standIn) openDevices() error {
	for _, drive := range s.config.Drives {
		f, mode := fieldsOf(drive), os.O_RDWR
		if f.ReadOnly {
			mode = os.O_RDONLY
		}
		disk, err := os.OpenFile(f.Disk, mode, 0)
		if err != nil {
			return err
		}
		s.disks = append(s.disks, disk)
	}
	listener, err := net.Listen("unix", fieldsOf(s.config.Vsock).Socket)
	if err == nil {
		go serveVsock(listener)
	}
	return err
}

// serveVsock hangs up on its first caller, as the VMM does until the guest listens.
func serveVsock(listener net.Listener) {
	for calls := 0; ; calls++ {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		if line, _ := bufio.NewReader(conn).ReadString('\n'); calls == 0 || line != "CONNECT 1024\n" {
			_ = conn.Close()
			continue
		}
		_, _ = io.WriteString(conn, "OK 1073741824\n"+standInGreeting)
		go func() { _, _ = io.Copy(conn, conn) }()
	}
}
