//go:build !linux && !darwin

package lease

import (
	"io/fs"
	"os"
)

// Here a file's holes, owner, links and attributes are not looked at.

func hasHoles(fs.FileInfo) bool                   { return false }
func isOwn(fs.FileInfo) bool                      { return true }
func hasOtherNames(fs.FileInfo) bool              { return false }
func nextData(_ *os.File, at int64) int64         { return at }
func imitate(*os.File, string, fs.FileInfo) error { return nil }
