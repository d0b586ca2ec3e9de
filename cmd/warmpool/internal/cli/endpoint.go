package cli

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/local"
)

// endpoint finds the service and the key to use there. The admin key is sent
// only to the service whose state folder it is in.
func endpoint() (url, key string, err error) {
	url, key = strings.TrimSpace(os.Getenv("WARMPOOL_URL")), strings.TrimSpace(os.Getenv("WARMPOOL_KEY"))
	if url != "" && key != "" {
		return url, key, nil
	}
	stateDir, err := local.StateDir()
	if err != nil {
		return "", "", err
	}
	here, err := local.Find(stateDir)
	switch {
	case url != "" && (errors.Is(err, local.ErrNoService) || err == nil && !sameService(url, here)):
		return "", "", fmt.Errorf("WARMPOOL_URL is not the service of %s, so set WARMPOOL_KEY to a key for it", stateDir)
	case err == nil && key == "":
		key, err = local.AdminKey(stateDir)
	}
	return here, key, err
}

// sameService reports whether a typed URL names the announced one.
func sameService(typed, announced string) bool {
	typed = strings.Replace(strings.TrimSuffix(typed, "/"), "localhost:", "127.0.0.1:", 1)
	return typed == announced || "http://"+typed == announced
}
