// Command warmpool serves a pool of warm microVMs, and is that service's client.
package main

import (
	"os"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/cli"
)

func main() {
	os.Exit(cli.Main(os.Args[1:]))
}
