package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/units"
)

// termFlags are the terms that acquire and run both ask for.
type termFlags struct {
	Template    string         `short:"t" placeholder:"NAME" default:"default" help:"The template."`
	Subject     string         `placeholder:"S" help:"Your name for the end customer. Without one the lease ends in the snapshot rung."`
	TTL         lifetime       `name:"ttl" placeholder:"D" help:"How long the lease lasts unless it is renewed."`
	Wait        *time.Duration `placeholder:"D" help:"How long to wait for an instance; 0 takes only one that is ready."`
	IdleTimeout lifetime       `placeholder:"D" help:"End the lease after this long without activity."`
	MaxLifetime lifetime       `placeholder:"D" help:"End the lease after this long, whatever the renewals."`
	Authority   lifetime       `placeholder:"D" help:"Revoke egress and credentials after this long."`
	Retention   lifetime       `placeholder:"D" help:"How long its record and outputs are kept."`
	RunID       string         `name:"run-id" placeholder:"ID" help:"Your name for the job."`
	Label       []string       `sep:"none" placeholder:"K=V" help:"A label. May be repeated."`
	Egress      []string       `xor:"egress" sep:"none" placeholder:"HOST" help:"Allow only this of the template's hosts. May be repeated."`
	NoEgress    bool           `xor:"egress" help:"Allow none of the template's hosts."`
	Secret      []string       `sep:"none" placeholder:"SPEC" help:"A secret that the broker adds to requests: name=N,host=H,env=VAR or file=PATH[,kind=K,header=H,user=U]."`
}

func (f *termFlags) request(con *console) (r lease.Request, err error) {
	r = lease.Request{
		Template: f.Template, Subject: f.Subject, TTL: time.Duration(f.TTL), RunID: f.RunID,
		IdleTimeout: time.Duration(f.IdleTimeout), MaxLifetime: time.Duration(f.MaxLifetime),
		Authority: time.Duration(f.Authority), Retention: time.Duration(f.Retention),
	}
	if f.Wait != nil {
		if r.Wait = *f.Wait; r.Wait == 0 {
			r.Wait = lease.NoWait
		}
	}
	if f.NoEgress || f.Egress != nil {
		r.Egress = &lease.EgressPolicy{Allow: rulesFor(f.Egress)}
	}
	for _, spec := range f.Secret {
		secret, err := parseSecret(con, spec)
		if err != nil {
			return r, fmt.Errorf("--secret: %w", err)
		}
		r.Secrets = append(r.Secrets, secret)
	}
	r.Labels, err = pairs("--label", f.Label)
	return r, err
}

// rulesFor keeps an empty host, as an unset shell variable gives, for the service to refuse.
func rulesFor(typed []string) (rules []*lease.EgressRule) {
	for _, hosts := range typed {
		for host := range strings.SplitSeq(hosts, ",") {
			rules = append(rules, &lease.EgressRule{Host: host})
		}
	}
	return rules
}

// lifetime is a duration that may not be typed as zero, which the API would take for its default.
type lifetime time.Duration

func (l *lifetime) UnmarshalText(text []byte) error {
	span, err := units.ParseDuration(string(text))
	if *l = lifetime(span); err == nil && span == 0 {
		return errors.New("it must be above zero; leave it out for the default")
	}
	return err
}

// parseSecret reads the value from a variable or a file, because every user of a machine can read a command line.
func parseSecret(con *console, spec string) (*lease.Secret, error) {
	fields := map[string]string{}
	for field := range strings.SplitSeq(spec, ",") {
		key, value, _ := strings.Cut(strings.TrimSpace(field), "=")
		if !slices.Contains([]string{"name", "host", "kind", "header", "user", "env", "file"}, key) {
			return nil, errors.New("its fields are name, host, kind, header, user, and env or file for the value, as in name=api,host=api.example.com,env=API_TOKEN")
		}
		fields[key] = value
	}
	secret := &lease.Secret{Name: fields["name"], Host: fields["host"], Kind: fields["kind"], Header: fields["header"], User: fields["user"]}
	var err error
	switch variable, file := fields["env"], fields["file"]; {
	case (variable == "") == (file == ""):
		err = errors.New("say where its value is, with one of env=VAR and file=PATH")
	case file != "":
		secret.Value, err = con.readSecret(file)
	default:
		if secret.Value = os.Getenv(variable); secret.Value == "" {
			err = errors.New("the variable that env= names is not set")
		}
	}
	return secret, err
}

type acquireCmd struct {
	termFlags
	Env            []string `short:"e" sep:"none" placeholder:"K=V" help:"A variable for every command of the lease. May be repeated."`
	Output         []string `sep:"none" placeholder:"PATH" help:"A file or folder to collect before the reset. May be repeated."`
	IdempotencyKey string   `placeholder:"K" help:"Repeating the command with the same key gives the same lease."`
	report
}

func (c *acquireCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	request, err := c.request(con)
	if err != nil {
		return err
	}
	request.Outputs, request.IdempotencyKey = c.Output, c.IdempotencyKey
	if request.Env, err = pairs("-e", c.Env); err != nil {
		return err
	}
	l, err := client.Acquire(ctx, request)
	if err != nil {
		return err
	}
	l.StopRenewing()
	return c.printValue(con, l.Info(), l.ID())
}
