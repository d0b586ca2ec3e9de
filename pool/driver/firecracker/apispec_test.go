//go:build apispec

package firecracker

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/go-openapi/loads"
	"github.com/go-openapi/spec"
	"github.com/go-openapi/strfmt"
	"github.com/go-openapi/validate"
)

const specVariable = "FIRECRACKER_API_SPEC"

var deprecated = regexp.MustCompile(`(?i)\bdeprecated\b`)

// loadSpec makes the spec as strict as Firecracker, which refuses unknown
// fields, and stricter still: a deprecated field counts as unknown.
func loadSpec(t *testing.T) *loads.Document {
	t.Helper()
	path := os.Getenv(specVariable)
	if inside, _ := filepath.Glob(filepath.Join(path, "firecracker*.yaml")); len(inside) == 1 {
		path = inside[0]
	}
	document, err := loads.Spec(path)
	if err != nil {
		t.Fatalf("%s must name Firecracker's API spec or its folder: %v", specVariable, err)
	}
	for name, schema := range document.Spec().Definitions {
		maps.DeleteFunc(schema.Properties, func(_ string, field spec.Schema) bool { return deprecated.MatchString(field.Description) })
		schema.AdditionalProperties = &spec.SchemaOrBool{Allows: false}
		document.Spec().Definitions[name] = schema
	}
	must(t, spec.ExpandSpec(document.Spec(), nil))
	return document
}

// checkRequest finds the request's operation and validates its body.
func checkRequest(document *loads.Document, r request) (operation *spec.Operation, body map[string]any, err error) {
	var id string
	for pattern, item := range document.Spec().Paths.Paths {
		prefix, _, hasID := strings.Cut(pattern, "{")
		if rest, ok := strings.CutPrefix(r.Path, prefix); ok && hasID == (rest != "") {
			operation, id = map[string]*spec.Operation{"GET": item.Get, "PUT": item.Put, "PATCH": item.Patch}[r.Method], rest
		}
	}
	if operation == nil {
		return nil, nil, errors.New("no such operation")
	}
	at := slices.IndexFunc(operation.Parameters, func(p spec.Parameter) bool { return p.In == "body" })
	if at < 0 {
		if r.Body != "" {
			err = errors.New("it takes no body")
		}
		return operation, nil, err
	}
	if !slices.Contains(document.Spec().Consumes, r.ContentType) {
		return nil, nil, fmt.Errorf("content type %q", r.ContentType)
	}
	if err := json.Unmarshal([]byte(r.Body), &body); err != nil {
		return nil, nil, err
	}
	for _, parameter := range operation.Parameters {
		if parameter.In == "path" && body[parameter.Name] != id {
			return nil, nil, fmt.Errorf("%s differs between path and body", parameter.Name)
		}
	}
	return operation, body, validate.AgainstSchema(operation.Parameters[at].Schema, body, strfmt.Default)
}

// vmm is how far one process has come, which decides what it accepts.
type vmm struct {
	configured, hasKernel, started, paused bool
}

// step holds the rules of the spec's summaries, and those that only Firecracker's source has.
func (v *vmm) step(operation *spec.Operation, body map[string]any) error {
	preBoot := strings.Contains(operation.Summary, "Pre-boot only")
	switch id := operation.ID; {
	case v.started && (preBoot || body["action_type"] == "InstanceStart"):
		return errors.New("pre-boot only")
	case !v.started && (strings.Contains(operation.Summary, "Post-boot only") || id == "patchVm"):
		return errors.New("post-boot only")
	case id == "loadSnapshot" && v.configured:
		return errors.New("a VMM that was configured cannot load a snapshot")
	case id == "loadSnapshot" && body["mem_backend"] == nil:
		return errors.New("no memory backend")
	case id == "loadSnapshot":
		v.started, v.paused = true, body["resume_vm"] != true
	case body["action_type"] == "InstanceStart" && !v.hasKernel:
		return errors.New("no boot source")
	case body["action_type"] == "InstanceStart":
		v.started = true
	case body["state"] == "Resumed":
		return errors.New("a resume can block vsock for good")
	case body["state"] == "Paused":
		v.paused = true
	case id == "createSnapshot" && !v.paused:
		return errors.New("the VM is not paused")
	case preBoot:
		v.configured, v.hasKernel = true, v.hasKernel || id == "putGuestBootSource"
	}
	return nil
}

// checkCalls takes all that one VMM was sent, and returns the operations in it.
func checkCalls(document *loads.Document, requests []request) (operations []string, err error) {
	var v vmm
	for _, r := range requests {
		operation, body, err := checkRequest(document, r)
		if err == nil {
			err = v.step(operation, body)
		}
		if err != nil {
			return nil, fmt.Errorf("%s %s %s: %w", r.Method, r.Path, r.Body, err)
		}
		operations = append(operations, operation.ID)
	}
	return operations, nil
}

func TestEveryRequestFollowsTheAPISpec(t *testing.T) {
	document, f, ctx := loadSpec(t), newFixture(t), t.Context()
	f.spec.KernelArgs = []string{"init_on_free=1"}
	m := f.restore(f.snapshot())
	_, dialled := m.Dial(ctx)
	_, inspected := m.Inspect(ctx)
	_, asked := m.LostWrites(ctx)
	must(t, errors.Join(dialled, inspected, asked, m.Park(ctx), m.Wake(ctx), m.WipeScratch(ctx), m.Destroy(ctx)))

	logs, err := os.ReadDir(f.logs)
	must(t, err)
	var sent []string
	for _, log := range logs {
		lines, err := os.ReadFile(filepath.Join(f.logs, log.Name()))
		must(t, err)
		var requests []request
		for line := range strings.Lines(string(lines)) {
			var r request
			must(t, json.Unmarshal([]byte(line), &r))
			requests = append(requests, r)
		}
		operations, err := checkCalls(document, requests)
		must(t, err)
		sent = append(sent, strings.Join(slices.Compact(operations), " "))
	}
	slices.Sort(sent)
	want := []string{
		"loadSnapshot getExportVmConfig createSyncAction",
		"putMachineConfiguration putGuestBootSource putGuestDriveByID putGuestVsock createSyncAction patchVm createSnapshot",
	}
	if !slices.Equal(sent, want) {
		t.Errorf("sent %q", sent)
	}
}

func TestTheSpecCheckCatchesKnownMistakes(t *testing.T) {
	send := func(method, path, body string) request { return request{method, path, "application/json", body} }
	kernel := send("PUT", "/boot-source", `{"kernel_image_path":"k"}`)
	start := send("PUT", "/actions", `{"action_type":"InstanceStart"}`)
	pause := send("PATCH", "/vm", `{"state":"Paused"}`)
	create := send("PUT", "/snapshot/create", `{"snapshot_path":"s","mem_file_path":"m"}`)
	load := send("PUT", "/snapshot/load", `{"snapshot_path":"s","mem_backend":{"backend_type":"File","backend_path":"m"},"resume_vm":true}`)
	document := loadSpec(t)
	for want, requests := range map[string][]request{
		"no such operation":            {send("POST", "/actions", start.Body)},
		"version in body is a forbid":  {load, pause, send("PUT", create.Path, `{"snapshot_path":"s","mem_file_path":"m","version":"1"}`)},
		"mem_file_path in body is a f": {send("PUT", load.Path, create.Body)},
		"typo in body is a forbidden":  {send("PUT", load.Path, strings.Replace(load.Body, `"File"`, `"File","typo":1`, 1))},
		"less than or equal to 32":     {send("PUT", "/machine-config", `{"vcpu_count":33,"mem_size_mib":128}`)},
		"must be of type string":       {send("PUT", kernel.Path, `{"kernel_image_path":null}`)},
		"differs between path":         {send("PUT", "/drives/a", `{"drive_id":"b","is_root_device":false}`)},
		"no boot source":               {start},
		"cannot load a snapshot":       {kernel, load},
		"pre-boot only":                {load, send("PUT", "/vsock", `{"guest_cid":3,"uds_path":"v"}`)},
		"post-boot only":               {kernel, pause},
		"not paused":                   {kernel, start, create},
		"block vsock":                  {load, pause, send("PATCH", "/vm", `{"state":"Resumed"}`)},
	} {
		_, err := checkCalls(document, requests)
		wantError(t, err, want)
	}
}
