// Getxattr prints the size of each named extended attribute of a file, which busybox cannot.
package main

import (
	"fmt"
	"os"
	"syscall"
)

func main() {
	for _, name := range os.Args[2:] {
		size, err := syscall.Getxattr(os.Args[1], name, nil)
		fmt.Println(name, size, err)
	}
}
