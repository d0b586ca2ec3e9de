//go:build linux

// These tests run the files of prometheus/ and grafana/ in a real Prometheus and Alertmanager, against a real pool.
package deploy

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service/servicetest"
	"github.com/warmpool/warmpool/proofs"
)

// patience detects a hang. Nothing is timed against it.
const patience = 2 * time.Minute

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func tool(t *testing.T, name string, args ...string) {
	t.Helper()
	if output, err := exec.Command(name, args...).CombinedOutput(); err != nil {
		t.Errorf("%s %q: %v\n%s", name, args, err, output)
	}
}

func TestTheRulesPassTheirOwnTests(t *testing.T) {
	t.Parallel()
	// Reading them here tells go test's cache what the result depends on.
	for _, name := range must(filepath.Glob("prometheus/*.yml")) {
		must(os.ReadFile(name))
	}
	tool(t, "promtool", "check", "config", "prometheus/prometheus.yml")
	tool(t, "promtool", "test", "rules", "prometheus/rules_test.yml")
}

func TestEveryAlertIsInTheManualAndTheRunbook(t *testing.T) {
	t.Parallel()
	alerts := func(file, pattern string) (names []string) {
		for _, match := range regexp.MustCompile("(?m)"+pattern+`(Warmpool\w+)`).FindAllStringSubmatch(string(must(os.ReadFile(file))), -1) {
			names = append(names, match[1])
		}
		return slices.Sorted(slices.Values(names))
	}
	want := alerts("prometheus/rules.yml", "alert: ")
	for page, pattern := range map[string]string{"../docs/monitoring.md": "^\\| `", "../docs/runbook.md": "^### "} {
		if got := alerts(page, pattern); got == nil || !slices.Equal(got, want) {
			t.Errorf("%s has %q, and the rules %q", page, got, want)
		}
	}
}

func TestEveryDefaultOwnerHasARouteAndNoAlertIsDropped(t *testing.T) {
	t.Parallel()
	routes := func(receiver string, labels ...string) {
		tool(t, "amtool", append([]string{"config", "routes", "test", "--config.file=prometheus/alertmanager.yml", "--verify.receivers=" + receiver}, labels...)...)
	}
	for _, proof := range proofs.Definitions() {
		routes(proof.Owner, "alertname=WarmpoolProofFailed", "owner="+proof.Owner)
	}
	routes("operators", "alertname=WarmpoolProofFailed", "owner=someone-new")
	routes("operators", "alertname=WarmpoolPoolExhausted")
}

func TestARealPoolUnderLoad(t *testing.T) {
	t.Parallel()
	registry := &listing{Registry: prometheus.NewRegistry()}
	registry.Registry.MustRegister(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	metrics := httptest.NewServer(promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	t.Cleanup(metrics.Close)
	notified := make(chan string, 100)
	receivers := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		var notice struct{ CommonLabels map[string]string }
		if json.NewDecoder(r.Body).Decode(&notice) == nil && notice.CommonLabels["alertname"] == "WarmpoolProofFailed" {
			notified <- fmt.Sprint(r.URL.Path, " ", notice.CommonLabels["proof"], " ", notice.CommonLabels["template"])
		}
	}))
	t.Cleanup(receivers.Close)

	alertmanager := daemon(t, "prometheus-alertmanager", "--cluster.listen-address=", "--storage.path="+t.TempDir(),
		"--config.file="+adapted(t, "prometheus/alertmanager.yml", "https://alerts.example", receivers.URL))
	server := daemon(t, "prometheus", "--storage.tsdb.path="+t.TempDir(), "--config.file="+adapted(t, "prometheus/prometheus.yml",
		"127.0.0.1:7421", metrics.Listener.Addr().String(), "127.0.0.1:9093", alertmanager,
		"scrape_interval: 15s", "scrape_interval: 1s", "evaluation_interval: 15s", "evaluation_interval: 1s", "rules.yml", must(filepath.Abs("prometheus/rules.yml"))))
	service := servicetest.Start(t, func(c *node.Config) {
		c.Registerer, c.Templates = registry, append(c.Templates, servicetest.Leaky(c.Templates[0], "leaky"))
	})
	client := must(lease.New(lease.Config{URL: service.URL, Key: service.Key}))
	use := func(template string) {
		id := service.Acquire(t, &api.AcquireRequest{Template: template, Subject: "someone", Wait: patience.String()}).GetId()
		must(client.Lease(id).Run(t.Context(), "nslookup", "refused.test"))
		must(service.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: id, Wait: true}))
	}

	t.Run("one failed proof reaches its owner", func(t *testing.T) {
		use("leaky")
		select {
		case got := <-notified:
			if got != "/storage filesystem leaky" {
				t.Errorf("notified: %s", got)
			}
		case <-time.After(patience):
			t.Error("nobody was notified")
		}
	})

	t.Run("every query of the Grafana dashboards returns data", func(t *testing.T) {
		queries := grafanaQueries(t)
		for deadline := time.Now().Add(patience); len(queries) > 0; {
			if time.Now().After(deadline) {
				t.Fatalf("no data from:\n%s", strings.Join(queries, "\n"))
			}
			use("default")
			use("leaky")
			queries = slices.DeleteFunc(queries, func(query string) bool { return hasData(t, server, query) })
		}
	})

	t.Run("the manual and the rules name the metrics that exist", func(t *testing.T) {
		documented := metricsIn("../docs/monitoring.md")
		if slices.Sort(documented); !slices.Equal(documented, slices.Sorted(slices.Values(registry.names))) {
			t.Errorf("docs/monitoring.md has %q, and the service %q", documented, slices.Sorted(slices.Values(registry.names)))
		}
		for _, used := range regexp.MustCompile(`[^:](warmpool_\w+)`).FindAllStringSubmatch(string(must(os.ReadFile("prometheus/rules.yml"))), -1) {
			if !slices.Contains(append(metricsIn("../docs/cluster.md"), documented...), strings.TrimSuffix(used[1], "_bucket")) {
				t.Errorf("a rule uses %s", used[1])
			}
		}
	})
}

// metricsIn lists the metrics in a page's tables.
func metricsIn(page string) (names []string) {
	for _, row := range regexp.MustCompile("(?m)^\\| `(warmpool_\\w+)`").FindAllStringSubmatch(string(must(os.ReadFile(page))), -1) {
		names = append(names, row[1])
	}
	return names
}

// listing is a registry that knows the names of its metrics, even of those that have no series yet.
type listing struct {
	*prometheus.Registry
	names []string
}

func (l *listing) Register(collector prometheus.Collector) error {
	descriptions := make(chan *prometheus.Desc, 100)
	collector.Describe(descriptions)
	close(descriptions)
	for description := range descriptions {
		l.names = append(l.names, strings.Split(description.String(), `"`)[1])
	}
	return l.Registry.Register(collector)
}

func (l *listing) MustRegister(all ...prometheus.Collector) {
	for _, collector := range all {
		must(0, l.Register(collector))
	}
}

// adapted copies an example with each of its placeholders replaced, so that it names only what the test started.
func adapted(t *testing.T, name string, pairs ...string) string {
	text := string(must(os.ReadFile(name)))
	for pair := range slices.Chunk(pairs, 2) {
		if !strings.Contains(text, pair[0]) {
			t.Fatalf("%s does not have %q", name, pair[0])
		}
	}
	path := filepath.Join(t.TempDir(), filepath.Base(name))
	must(0, os.WriteFile(path, []byte(strings.NewReplacer(pairs...).Replace(text)), 0o600))
	return path
}

// daemon runs a program of the Prometheus project until the test ends, and returns its address.
func daemon(t *testing.T, name string, args ...string) string {
	command := exec.CommandContext(t.Context(), name, append(args, "--web.listen-address=127.0.0.1:0")...)
	log := bufio.NewReader(must(command.StderrPipe()))
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = command.Wait() })
	listening, said := regexp.MustCompile(`"Listening on".* address=(\S+)`), ""
	for !listening.MatchString(said) {
		line, err := log.ReadString('\n')
		if said += line; err != nil {
			t.Fatalf("%s ended: %s", name, said)
		}
	}
	go func() { _, _ = io.Copy(io.Discard, log) }()
	return listening.FindStringSubmatch(said)[1]
}

// grafanaQueries returns the queries of the panels and of the variables, as Grafana would send them for all templates.
func grafanaQueries(t *testing.T) (queries []string) {
	variables := strings.NewReplacer("$template", ".+", "$__rate_interval", "1m")
	for _, name := range []string{"grafana/capacity.json", "grafana/proofs.json"} {
		var dashboard struct {
			Templating struct {
				List []struct{ Type, Query string }
			}
			Panels []struct {
				Title   string
				Targets []struct{ Expr string }
			}
		}
		if err := json.Unmarshal(must(os.ReadFile(name)), &dashboard); err != nil || len(dashboard.Panels) == 0 {
			t.Fatalf("%s has no panels: %v", name, err)
		}
		for _, variable := range dashboard.Templating.List {
			if variable.Type == "query" {
				queries = append(queries, regexp.MustCompile(`^label_values\((\w+), (\w+)\)$`).ReplaceAllString(variable.Query, `$1{$2!=""}`))
			}
		}
		for _, panel := range dashboard.Panels {
			if len(panel.Targets) == 0 {
				t.Errorf("%s: %s has no query", name, panel.Title)
			}
			for _, target := range panel.Targets {
				queries = append(queries, variables.Replace(target.Expr))
			}
		}
	}
	return queries
}

// hasData does not count NaN, which Grafana draws as nothing.
func hasData(t *testing.T, server, query string) bool {
	response, err := http.PostForm("http://"+server+"/api/v1/query", url.Values{"query": {query}})
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	var reply struct {
		Error string
		Data  struct{ Result []struct{ Value [2]any } }
	}
	if err := json.NewDecoder(response.Body).Decode(&reply); err != nil || reply.Error != "" {
		t.Fatalf("%s: %v %s", query, err, reply.Error)
	}
	return slices.ContainsFunc(reply.Data.Result, func(series struct{ Value [2]any }) bool { return series.Value[1] != "NaN" })
}
