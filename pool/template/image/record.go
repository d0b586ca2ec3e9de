package image

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
)

// record is what is stored beside a disk.
type record struct {
	Image
	DiskSize int64
	// Sum covers the rest. The first release wrote none, and its records get one when their disk has been checked.
	Sum string
}

func (r record) sum() string {
	return fmt.Sprintf("sha256:%x", sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q %q %d", r.Digest, r.DiskDigest, r.Env, r.User, r.WorkDir, r.DiskSize)))
}

func (r record) write(dir string) error {
	r.Sum = r.sum()
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return cachefile.Replace(filepath.Join(dir, recordFile), data)
}

func readRecord(dir string) (r record, err error) {
	path := filepath.Join(dir, recordFile)
	data, err := os.ReadFile(path)
	if err != nil {
		return r, cachefile.Damaged(err)
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if decoder.Decode(&r) != nil || r.Sum != "" && r.Sum != r.sum() {
		return r, fmt.Errorf("%w: %s does not have its digest", cachefile.ErrDamaged, path)
	}
	return r, nil
}
