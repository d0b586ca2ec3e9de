package firecracker

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"

	"github.com/firecracker-microvm/firecracker-go-sdk/client"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	ops "github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	"github.com/go-openapi/runtime"
	openapi "github.com/go-openapi/runtime/client"
	"github.com/go-openapi/strfmt"

	"github.com/warmpool/warmpool/pool/driver"
)

const (
	// kernelArgs replace Firecracker's own, which forbid modules. A panic ends the VMM.
	kernelArgs = "console=ttyS0 8250.nr_uarts=1 quiet reboot=k panic=-1 " +
		"i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce warmpool.channel=vsock"
	// guestCID may repeat: each VMM has a vsock device of its own.
	guestCID = 3
	// maxResponse is far above any answer, and bounds what a VMM that was taken over can send.
	maxResponse = 1 << 20
	mebibyte    = 1 << 20
)

// api is every request that the driver sends. It uses the SDK's generated
// client, since the wrapper around that gives up after half a second.
type api struct {
	transport runtime.ContextualTransport
	ops       ops.ClientIface
}

func newAPI(dial func(context.Context) (net.Conn, error)) api {
	transport := openapi.New(client.DefaultHost, client.DefaultBasePath, client.DefaultSchemes)
	transport.Debug = false // It would follow the variable DEBUG.
	transport.Transport = &http.Transport{
		// A connection costs microseconds, and one kept for each idle VM would cost two goroutines.
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			conn, err := dial(ctx)
			if err != nil {
				return nil, err
			}
			return boundedConn{conn, io.LimitReader(conn, maxResponse)}, nil
		},
	}
	return api{transport: transport, ops: ops.New(transport, strfmt.Default)}
}

type boundedConn struct {
	net.Conn
	bounded io.Reader
}

func (c boundedConn) Read(p []byte) (int, error) { return c.bounded.Read(p) }

func (a api) boot(ctx context.Context, spec driver.Spec) error {
	_, err := a.ops.PutMachineConfiguration(ops.NewPutMachineConfigurationParamsWithContext(ctx).WithBody(&models.MachineConfiguration{
		VcpuCount: new(int64(spec.Caps.CPUs)), MemSizeMib: new(spec.Caps.Memory / mebibyte),
	}))
	if err != nil {
		return fault("set CPUs and memory", err)
	}
	_, err = a.ops.PutGuestBootSource(ops.NewPutGuestBootSourceParamsWithContext(ctx).WithBody(&models.BootSource{
		KernelImagePath: new(kernelFile), InitrdPath: initrdFile,
		BootArgs: strings.Join(append([]string{kernelArgs}, spec.KernelArgs...), " "),
	}))
	if err != nil {
		return fault("set the kernel", err)
	}
	// The guest names disks in this order. Neither is the kernel's root: the agent mounts them.
	for _, disk := range []string{rootFile, scratchFile} {
		_, err = a.ops.PutGuestDriveByID(ops.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID(disk).WithBody(&models.Drive{
			DriveID: &disk, PathOnHost: &disk, IsReadOnly: new(disk == rootFile), IsRootDevice: new(false),
		}))
		if err != nil {
			return fault("attach the "+disk+" disk", err)
		}
	}
	_, err = a.ops.PutGuestVsock(ops.NewPutGuestVsockParamsWithContext(ctx).WithBody(&models.Vsock{
		GuestCid: new(int64(guestCID)), UdsPath: new(vsockSocket),
	}))
	if err != nil {
		return fault("attach vsock", err)
	}
	_, err = a.ops.CreateSyncAction(ops.NewCreateSyncActionParamsWithContext(ctx).WithInfo(&models.InstanceActionInfo{
		ActionType: new(models.InstanceActionInfoActionTypeInstanceStart),
	}))
	return fault("start the VM", err)
}

// save leaves the VM paused. It must stay so: in 1.16.1 a resume can block vsock for good.
func (a api) save(ctx context.Context) error {
	if _, err := a.ops.PatchVM(ops.NewPatchVMParamsWithContext(ctx).WithBody(&models.VM{State: new(models.VMStatePaused)})); err != nil {
		return fault("pause the VM", err)
	}
	_, err := a.ops.CreateSnapshot(ops.NewCreateSnapshotParamsWithContext(ctx).WithBody(&models.SnapshotCreateParams{
		SnapshotPath: new(stateFile), MemFilePath: new(memoryFile),
	}))
	return fault("write the snapshot", err)
}

// restore writes its own body, since the SDK's model has only a deprecated way to name the memory file.
func (a api) restore(ctx context.Context) error {
	_, err := a.transport.SubmitContext(ctx, &runtime.ClientOperation{
		ID: "loadSnapshot", Method: http.MethodPut, PathPattern: "/snapshot/load", Reader: &ops.LoadSnapshotReader{},
		Params: runtime.ClientRequestWriterFunc(func(request runtime.ClientRequest, _ strfmt.Registry) error {
			return request.SetBodyParam(map[string]any{
				"snapshot_path": stateFile,
				"mem_backend":   map[string]string{"backend_type": "File", "backend_path": memoryFile},
				"resume_vm":     true,
			})
		}),
	})
	return fault("load the snapshot", err)
}

func (a api) config(ctx context.Context) (*models.FullVMConfiguration, error) {
	response, err := a.ops.GetExportVMConfig(ops.NewGetExportVMConfigParamsWithContext(ctx))
	if err != nil {
		return nil, fault("read the VM's configuration", err)
	}
	return response.Payload, nil
}

func (a api) flushMetrics(ctx context.Context) error {
	_, err := a.ops.CreateSyncAction(ops.NewCreateSyncActionParamsWithContext(ctx).WithInfo(&models.InstanceActionInfo{
		ActionType: new(models.InstanceActionInfoActionTypeFlushMetrics),
	}))
	return fault("have the VMM write its metrics", err)
}

// fault names the step that failed.
func fault(step string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", step, err)
}
