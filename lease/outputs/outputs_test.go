package outputs_test

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/warmpool/warmpool/lease/outputs"
)

// Collecting from real guests, into a bucket and into a folder, is tested through the service and the node.

func TestAFolderKeepsAWholeObjectOrNothing(t *testing.T) {
	dir := t.TempDir()
	store, cut := outputs.Folder(dir), errors.New("cut short")
	for _, name := range []string{"acme/ls-1/0", "acme/ls-10/0"} {
		if err := store.Put(t.Context(), name, strings.NewReader("whole"), -1, unlimited); err != nil {
			t.Fatal(err)
		}
	}
	if err := store.Put(t.Context(), "acme/ls-10/0", io.MultiReader(strings.NewReader("half"), iotest.ErrReader(cut)), -1, unlimited); !errors.Is(err, cut) {
		t.Errorf("got %v", err)
	}
	if err := store.RemoveAll(t.Context(), "acme/ls-1"); err != nil {
		t.Fatal(err)
	}
	files, _ := filepath.Glob(dir + "/acme/*/*")
	if content, _ := os.ReadFile(dir + "/acme/ls-10/0"); len(files) != 1 || string(content) != "whole" {
		t.Errorf("the folder has %v, holding %q", files, content)
	}
}

func TestALocationThatCannotWorkIsRefusedByName(t *testing.T) {
	for want, location := range map[string]outputs.Location{
		"gs://results":      {To: "gs://results"},
		"s3://":             {To: "s3://"},
		"localhost:9000":    {To: "s3://results", Endpoint: "localhost:9000"},
		"localhost/results": {To: "s3://results", Endpoint: "http://localhost/results"},
	} {
		if _, err := outputs.Open(location); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: %v", location, err)
		}
	}
}
