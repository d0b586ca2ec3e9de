package cli

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestNoOutputOfOursCarriesATerminalControl(t *testing.T) {
	const typed = "a\x1b]0;title\a\u009b2J\r\tb\u202e\x9bü"
	for name, show := range map[string]func(*console) error{
		"table":   func(con *console) error { return report{}.printTable(con, nil, newTable(typed, "next")) },
		"line":    func(con *console) error { return con.println(typed) },
		"message": func(con *console) error { con.say("%s", typed); return nil },
		"JSON":    func(con *console) error { return con.printJSON(typed) },
		"account": func(con *console) error {
			var account page
			account.hang(typed, typed)
			return account.print(con.stdout)
		},
	} {
		file, err := os.Create(filepath.Join(t.TempDir(), "out"))
		if err != nil {
			t.Fatal(err)
		}
		defer file.Close()
		if err := show(&console{stdout: file, stderr: file}); err != nil {
			t.Fatal(err)
		}
		text, _ := os.ReadFile(file.Name())
		shown := strings.TrimSuffix(string(text), "\n")
		if strings.ContainsAny(shown, "\x1b\a\u009b\r\t\n\u202e") || strings.Contains(shown, "\x9b") || !strings.Contains(shown, "ü") {
			t.Errorf("a %s shows %q", name, shown)
		}
		var decoded string
		if name == "JSON" && (json.Unmarshal(text, &decoded) != nil || decoded != strings.ToValidUTF8(typed, "\uFFFD")) {
			t.Errorf("JSON reads back as %q", decoded)
		}
	}
}
