package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// publicKeyFile is where a service leaves the public half of its signing key.
const publicKeyFile = "receipt.key.pub"

type receiptCmd struct {
	leaseArg
	Signed bool `help:"Print the signed envelope, which verify reads."`
	report
}

func (c *receiptCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	reply, err := client.Leases.GetReceipt(ctx, &api.GetReceiptRequest{Lease: c.Lease, Signed: c.Signed})
	if err != nil {
		return err
	}
	if c.Signed {
		return con.printJSON(reply.Envelope)
	}
	return con.printReceipt(reply.Receipt, c.JSON)
}

// printReceipt gives a pipe or a file JSON, because a receipt is a record, and a terminal an account to read.
func (c *console) printReceipt(fields *structpb.Struct, asJSON bool) error {
	if asJSON || !isTerminal(c.stdout) {
		return c.printJSON(fields)
	}
	r, err := decodeReceipt(fields)
	if err != nil {
		return err
	}
	var account page
	account.cleanup(r)
	return account.print(c.stdout)
}

func decodeReceipt(fields *structpb.Struct) (r receipt.Receipt, err error) {
	text, err := fields.MarshalJSON()
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	return r, err
}

type keyCmd struct{ report }

func (c *keyCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	reply, err := client.Leases.GetSigningKey(ctx, &api.GetSigningKeyRequest{})
	if err != nil {
		return err
	}
	if c.JSON {
		return con.printJSON(reply)
	}
	key, err := receipt.ParsePublicKey([]byte(reply.PublicKey))
	if err == nil {
		_, err = con.stdout.Write(receipt.MarshalPublicKey(key))
	}
	return err
}

type verifyCmd struct {
	File string `arg:"" help:"One or more signed receipts, or - for standard input."`
	Key  string `placeholder:"FILE" help:"The public key, from public-key. By default, the one in the state folder."`
	report
}

// verdict is what verify --json prints.
type verdict struct {
	Valid bool   `json:"valid"`
	Error string `json:"error,omitempty"`
	// Altered names the sections that differ from what was signed.
	Altered  []string          `json:"altered,omitempty"`
	Gap      string            `json:"gap,omitempty"`
	Receipts []receipt.Receipt `json:"receipts,omitempty"`
}

func (c *verifyCmd) Run(con *console) error {
	signed, err := c.verify(con)
	var v verdict
	// A tenant's receipts have gaps wherever a stranger leased the instance.
	if gap, ok := errors.AsType[*receipt.GapError](err); ok {
		v.Gap, err = gap.Error(), nil
	}
	if err != nil {
		if altered, ok := errors.AsType[*receipt.AlteredError](err); ok {
			v.Altered = altered.Sections
		}
		if v.Error = err.Error(); c.JSON {
			return errors.Join(err, con.printJSON(v))
		}
		return err
	}

	v.Valid = true
	rows := newTable("LEASE", "SIGNATURE", "TENANT", "RESET", "PROOFS", "REUSABLE BY")
	for _, s := range signed {
		r := s.Receipt
		v.Receipts = append(v.Receipts, r)
		rows.row(r.Lease, "valid", r.Contract.Tenant, r.Level, tally(r.Proofs), r.ReusableBy)
	}
	if v.Gap != "" {
		con.say("%s", v.Gap)
	}
	return c.printTable(con, v, rows)
}

func (c *verifyCmd) verify(con *console) ([]*receipt.Signed, error) {
	keyFile := cmp.Or(c.Key, filepath.Join(lease.StateDir(), publicKeyFile))
	text, err := con.readSmall(keyFile)
	if c.Key == "" && errors.Is(err, fs.ErrNotExist) {
		return nil, errors.New("no service has run here, so name the signer's key with --key FILE; `warmpool public-key` prints it")
	} else if err != nil {
		return nil, err
	}
	key, err := receipt.ParsePublicKey(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", keyFile, err)
	}

	file, err := con.open(c.File)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	signed, err := receipt.VerifyAll(key, file)
	if err != nil {
		err = fmt.Errorf("%s: %w", file.Name(), err)
	}
	return signed, err
}
