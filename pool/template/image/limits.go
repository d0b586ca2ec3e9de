package image

import (
	"errors"
	"fmt"

	"github.com/dustin/go-humanize"
)

// Limits on one image, all layers together, whether or not a later layer deletes what they count.
const (
	maxBytes    = 32 << 30  // of file contents, unpacked
	maxEntries  = 1_000_000 // of files, folders, links and whiteouts
	maxMetadata = 256 << 20 // of names, link targets and extended attributes
	maxPath     = 4095      // PATH_MAX, less its terminator
	maxDepth    = 256       // of folders in a path
	maxName     = 255
	maxSymlinks = 40 // followed in one path, as in Linux
	maxLayers   = 256
	maxDocument = 8 << 20 // of one index, manifest or configuration
)

// ErrLimit marks the refusal of an image that is past one of the stated limits.
var ErrLimit = errors.New("over the limit")

func overLimit(limit int64, unit string) error {
	return fmt.Errorf("%w of %s %s", ErrLimit, humanize.Comma(limit), unit)
}

func overSize(limit uint64, of string) error {
	return fmt.Errorf("%w of %s of %s", ErrLimit, humanize.IBytes(limit), of)
}

// usage is what an image has taken of its limits.
type usage struct{ bytes, entries, metadata, stream int64 }

// count admits one more entry, before any of its contents are read.
func (u *usage) count(size int64, metadata int) error {
	switch {
	case size > maxBytes-u.bytes:
		return overSize(maxBytes, "files")
	case u.entries == maxEntries:
		return overLimit(maxEntries, "entries")
	case int64(metadata) > maxMetadata-u.metadata:
		return overSize(maxMetadata, "names, link targets and extended attributes")
	}
	u.bytes += size
	u.entries++
	u.metadata += int64(metadata)
	return nil
}
