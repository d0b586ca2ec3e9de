// Package work measures commands and file transfers through the library, curl
// and the CLI, against a real `warmpool serve`, beside the bare channel to an
// agent on the same driver. It has no code of its own:
//
//	go test ./bench/work -run '^$' -bench . -benchtime 1x -timeout 1h -driver container
package work
