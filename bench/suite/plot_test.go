package suite

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/pool/driver"
)

func plotAll() error { return errors.Join(plotLatency(), plotThroughput(), plotRungs()) }

// series is one line or set of bars, as rows of gnuplot data.
type series struct{ title, style, rows string }

func plot(file, settings string, all []series) error {
	if len(all) == 0 {
		return nil
	}
	var clauses []string
	var data string
	for _, s := range all {
		clauses, data = append(clauses, fmt.Sprintf("'-' %s title %q", s.style, s.title)), data+s.rows+"e\n"
	}
	cmd := exec.CommandContext(context.Background(), "gnuplot")
	cmd.Dir, cmd.Stdin = *outDir, strings.NewReader(fmt.Sprintf(
		"set terminal svg size 900,480 background 'white' noenhanced font 'sans,13'\nset output %q\nset grid\nset key outside\n%s\nplot %s\n%s",
		file, settings, strings.Join(clauses, ", "), data))
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("plot %s: %w: %s", file, err, output)
	}
	return nil
}

func plotLatency() error {
	var all []series
	for _, r := range results.Latency {
		name, trivial := strings.CutPrefix(r.Name, "trivial/")
		name, ours := strings.CutSuffix(name, "/snapshot/go")
		if !trivial || strings.Contains(name, "/") {
			continue
		}
		s := series{title: name, style: "with steps lw 2 dt 2"}
		if ours {
			s = series{title: "warmpool, " + name, style: "with steps lw 3"}
		}
		for i, sample := range r.FirstCommand.Samples {
			s.rows += fmt.Sprintf("%.3f %.1f\n", sample, 100*float64(i+1)/float64(len(r.FirstCommand.Samples)))
		}
		all = append(all, s)
	}
	return plot("latency.svg", "set logscale x\nset xlabel 'time to first command (ms)'\nset ylabel 'arrivals served (%)'", all)
}

func plotThroughput() error {
	var all []series
	for _, name := range slices.Sorted(maps.Keys(results.Throughput)) {
		s := series{title: name, style: "with linespoints lw 2"}
		for _, r := range results.Throughput[name] {
			s.rows += fmt.Sprintf("%.2f %.3f\n", r.Rate, r.FirstCommand.P95)
		}
		all = append(all, s)
	}
	return plot("throughput.svg", fmt.Sprintf("set logscale xy\nset yrange [1:3000]\nset xlabel 'offered leases a second'\nset ylabel 'first command p95 (ms)'\n"+
		"set arrow from graph 0, first %[1]g to graph 1, first %[1]g nohead dt 2 lc 'red'\nset label 'budget' at graph 0.02, first %[1]g offset 0,0.7", bench.Milliseconds(budget)), all)
}

func plotRungs() error {
	if len(results.Rungs) == 0 {
		return nil
	}
	bar := func(title string, height func(rungCosts) float64) series {
		s := series{title: title, style: "using 2:xtic(1)"}
		for _, costs := range results.Rungs {
			s.rows += fmt.Sprintf("%s %.3f\n", costs.Name, height(costs))
		}
		return s
	}
	var all []series
	for _, rung := range driver.Levels() {
		all = append(all, bar(string(rung), func(c rungCosts) float64 { return c.Rungs[string(rung)] }))
	}
	all = append(all, bar("seven proofs", func(c rungCosts) float64 { return c.Proofs }))
	return plot("rungs.svg", "set style data histograms\nset style histogram rowstacked\nset style fill solid 0.8\nset boxwidth 0.7\n"+
		"set xtics rotate by 35 right\nset ylabel 'median (ms)'", all)
}
