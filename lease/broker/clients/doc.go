// Package clients holds only tests: pip, npm, git, curl and Node, as a real
// distribution ships them, against the broker. They run on the OCI drivers,
// where such programs are fast, and so need root.
package clients
