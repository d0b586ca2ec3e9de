package lease_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease"
)

func fatalIf(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func Example() {
	ctx := context.Background()
	client, err := lease.New(lease.Config{}) // WARMPOOL_URL and WARMPOOL_KEY, or the local service
	fatalIf(err)
	l, err := client.Acquire(ctx, lease.Request{})
	fatalIf(err)
	defer l.Close()

	result, err := l.Run(ctx, "echo", "hello")
	fatalIf(err)
	fmt.Print(result.Stdout)
	// Output: hello
}

func ExampleLease_Exec() {
	ctx := context.Background()
	client, err := lease.New(lease.Config{})
	fatalIf(err)
	l, err := client.Acquire(ctx, lease.Request{Subject: "customer-17"})
	fatalIf(err)
	defer l.Close()

	exit, err := l.Exec(ctx, lease.Command{
		Args:    []string{"sh", "-c", "sort; exit 3"},
		Stdin:   strings.NewReader("pear\napple\n"),
		Stdout:  os.Stdout,
		Timeout: time.Minute,
	})
	fatalIf(err)
	fmt.Println(exit.Reason, exit.Code)
	// Output:
	// apple
	// pear
	// exited 3
}

func ExampleError() {
	client, err := lease.New(lease.Config{})
	fatalIf(err)
	_, err = client.Acquire(context.Background(), lease.Request{Template: "misspelt"})
	if refusal, ok := errors.AsType[*lease.Error](err); ok {
		fmt.Println(refusal.Reason, errors.Is(err, lease.ErrUnknownTemplate))
	}
	// Output: unknown_template true
}

// A coding agent's hour, on a template named python: copy a repository in, run
// its tests, start its server, call that, and copy the results out.
func Example_codingAgent() {
	ctx := context.Background()
	client, err := lease.New(lease.Config{})
	fatalIf(err)
	l, err := client.Acquire(ctx, lease.Request{Template: "python", Wait: 2 * time.Minute})
	fatalIf(err)
	defer l.Close()

	_, err = l.Files().CopyIn(ctx, "repo", ".")
	fatalIf(err)
	exit, err := l.Exec(ctx, lease.Command{
		Args: []string{"python3", "-m", "pytest", "--junitxml=results/tests.xml"}, Dir: "repo", Timeout: 5 * time.Minute,
	})
	fatalIf(err)
	fmt.Println("tests:", exit)

	server, err := l.Start(ctx, lease.Command{Args: []string{"python3", "app.py"}, Dir: "repo"})
	fatalIf(err)
	web := http.Client{Timeout: time.Minute, Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) { return l.Dial(ctx, 8000) },
	}}
	response, err := web.Get("http://localhost/2/3")
	for ; errors.Is(err, lease.ErrPortClosed); response, err = web.Get("http://localhost/2/3") {
		time.Sleep(100 * time.Millisecond)
	}
	fatalIf(err)
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	fatalIf(err)
	fmt.Printf("server: %s", answer)
	fatalIf(server.Signal(ctx, "TERM"))

	_, err = l.Files().CopyOut(ctx, "repo/results", ".")
	fatalIf(err)
}
