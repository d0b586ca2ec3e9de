// Package kernel supplies the guest's kernel and initramfs. The kernel is the host distribution's,
// unpacked into the cache without root and without being installed, or one that the operator names.
package kernel

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"

	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
	"github.com/warmpool/warmpool/pool/template/internal/decompress"
)

// GuestModules are the modules that a guest needs on any microVM driver.
var GuestModules = []string{"virtio_mmio", "virtio_blk", "virtio_console", "vmw_vsock_virtio_transport", "overlay"}

// ErrNotInstalled reports that the cache holds no kernel yet.
var ErrNotInstalled = errors.New("no guest kernel")

// Kernel is a bootable x86-64 kernel and its modules.
type Kernel struct {
	Image   string // path of a bzImage or an ELF
	Release string // as uname -r prints it
	Digest  string // "sha256:…" of Image

	modulesDir string // empty when all is built in
	cacheDir   string // empty for an operator's own
}

// Names in the cache.
const (
	installDir  = "kernel"
	imageFile   = "vmlinuz"
	modulesName = "modules"
)

// Open returns the kernel that Install put in cacheDir, once it and its modules have matched their digests.
func Open(cacheDir string) (*Kernel, error) {
	k, err := openUnchecked(cacheDir)
	if err != nil {
		return nil, err
	}
	if _, err := cachefile.OpenFolder(filepath.Join(cacheDir, installDir)); err != nil {
		return nil, err
	}
	return k, nil
}

func openUnchecked(cacheDir string) (*Kernel, error) {
	dir := filepath.Join(cacheDir, installDir)
	k, err := OpenCustom(filepath.Join(dir, imageFile), filepath.Join(dir, modulesName))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w in %s: run `warmpool setup`", ErrNotInstalled, dir)
	} else if err != nil {
		return nil, err
	}
	k.cacheDir = cacheDir
	return k, nil
}

// Reopen returns the kernel as it is now, for a template to be built from. One from the cache is
// checked against its digests, and fetched again if it has gone or changed.
func (k *Kernel) Reopen(ctx context.Context, progress io.Writer) (*Kernel, error) {
	if k.cacheDir == "" {
		return OpenCustom(k.Image, k.modulesDir)
	}
	return openOrInstall(ctx, k.cacheDir, progress)
}

// OpenCustom returns an operator's own kernel. modulesDir is its /lib/modules/RELEASE folder, or
// empty when everything that a guest needs is built in.
func OpenCustom(image, modulesDir string) (*Kernel, error) {
	data, err := os.ReadFile(image)
	if err != nil {
		return nil, fmt.Errorf("guest kernel: %w", err)
	}
	release, err := releaseOf(data)
	if err != nil {
		return nil, fmt.Errorf("guest kernel %s: %w", image, err)
	}
	if modulesDir != "" {
		if _, err := os.ReadDir(modulesDir); err != nil {
			return nil, fmt.Errorf("guest kernel's modules: %w", err)
		}
	}
	if image, err = filepath.Abs(image); err != nil {
		return nil, err
	}
	digest := fmt.Sprintf("sha256:%x", sha256.Sum256(data))
	return &Kernel{Image: image, Release: release, Digest: digest, modulesDir: modulesDir}, nil
}

// Offsets in a bzImage's setup header, from the kernel's Documentation/arch/x86/boot.rst.
const (
	setupSectorsAt  = 0x1f1
	magicAt         = 0x202
	versionAt       = 0x20e
	payloadOffsetAt = 0x248
	payloadLengthAt = 0x24c
	headerEnd       = 0x250
	sectorSize      = 512
)

var (
	errNotKernel = errors.New("not an x86-64 Linux kernel: give a bzImage (vmlinuz) or an ELF (vmlinux)")
	errCutShort  = errors.New("the file is cut short")
	banner       = regexp.MustCompile(`Linux version (\d\S*) `)
)

func isELF(data []byte) bool { return bytes.HasPrefix(data, []byte("\x7fELF")) }

func releaseOf(data []byte) (string, error) {
	if isELF(data) {
		match := banner.FindSubmatch(data)
		if match == nil {
			return "", errNotKernel
		}
		return string(match[1]), nil
	}
	if _, err := payloadOf(data); err != nil {
		return "", err
	}
	start := min(len(data), sectorSize+int(binary.LittleEndian.Uint16(data[versionAt:])))
	release, _, _ := bytes.Cut(data[start:min(len(data), start+128)], []byte(" "))
	return string(release), nil
}

// payloadOf returns a bzImage's compressed kernel, whose last four bytes give its unpacked size.
func payloadOf(data []byte) ([]byte, error) {
	if len(data) < headerEnd || !bytes.HasPrefix(data[magicAt:], []byte("HdrS")) {
		return nil, errNotKernel
	}
	start := (int(data[setupSectorsAt])+1)*sectorSize + int(binary.LittleEndian.Uint32(data[payloadOffsetAt:]))
	length := int(binary.LittleEndian.Uint32(data[payloadLengthAt:]))
	if length < 8 || start+length > len(data) {
		return nil, errCutShort
	}
	return data[start : start+length], nil
}

// WriteELF writes the ELF kernel that the bzImage at image holds. An ELF passes through.
func WriteELF(w io.Writer, image string) error {
	data, err := os.ReadFile(image)
	if err == nil {
		err = writeELF(w, data)
	}
	if err != nil {
		return fmt.Errorf("unpack guest kernel %s: %w", image, err)
	}
	return nil
}

func writeELF(w io.Writer, data []byte) error {
	if isELF(data) {
		_, err := w.Write(data)
		return err
	}
	payload, err := payloadOf(data)
	if err != nil {
		return err
	}
	if !bytes.HasPrefix(payload, []byte("\x1f\x8b")) { // only gzip counts the size as part of its stream
		payload = payload[:len(payload)-4]
	}
	elf, err := decompress.NewReader(bytes.NewReader(payload))
	if err != nil {
		return err
	}
	defer elf.Close()
	head := make([]byte, 4)
	if _, err := io.ReadFull(elf, head); err != nil {
		return err
	}
	if !isELF(head) {
		return errors.New("its compression is none of gzip, bzip2, xz, lz4 and zstd")
	}
	_, err = io.Copy(w, io.MultiReader(bytes.NewReader(head), elf))
	return err
}
