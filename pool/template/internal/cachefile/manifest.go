package cachefile

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/warmpool/warmpool/pool/driver/sparse"
)

// ManifestFile gives the digest of every other file in its folder, and below it.
const ManifestFile = "manifest.json"

// WriteManifest records what dir holds.
func WriteManifest(dir string) error {
	names, err := list(dir)
	if err != nil {
		return err
	}
	digests := map[string]string{}
	for _, name := range names {
		if digests[name], err = sparse.Digest(filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	manifest, err := json.Marshal(digests)
	if err != nil {
		return err
	}
	return Replace(filepath.Join(dir, ManifestFile), manifest)
}

// OpenFolder hashes every file in dir, and fails with ErrDamaged unless they are just what its manifest has.
func OpenFolder(dir string) ([]File, error) {
	manifest, err := os.ReadFile(filepath.Join(dir, ManifestFile))
	if err != nil {
		return nil, Damaged(err)
	}
	names, err := list(dir)
	if err != nil {
		return nil, Damaged(err)
	}
	var digests map[string]string
	if json.Unmarshal(manifest, &digests) != nil || len(digests) != len(names) {
		return nil, fmt.Errorf("%w: %s does not match its manifest", ErrDamaged, dir)
	}
	files := make([]File, len(names))
	for i, name := range names {
		if files[i], err = (File{Path: filepath.Join(dir, name), Digest: digests[name]}).Rehash(Unwatched); err != nil {
			return nil, err
		}
	}
	return files, nil
}

func list(dir string) (names []string, err error) {
	err = fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && name != ManifestFile {
			names = append(names, name)
		}
		return err
	})
	return names, err
}
