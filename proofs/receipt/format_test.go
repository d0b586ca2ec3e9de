package receipt_test

import (
	"crypto/ed25519"
	"os"
	"testing"

	"github.com/warmpool/warmpool/proofs/receipt"
)

func TestAReceiptOfVersionOneStillVerifies(t *testing.T) {
	envelope, err := os.ReadFile("testdata/receipt-v1.json")
	if err != nil {
		t.Fatal(err)
	}
	signed, err := receipt.Verify(receipt.PublicKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))), envelope)
	if err != nil {
		t.Fatal(err)
	}
	if r := signed.Receipt; r.Contract.Tenant != "acme" || len(r.Adopted) != 1 || r.Proofs.Get(receipt.Memory).Verdict != receipt.Pass ||
		r.ReusableBy != receipt.ReuseAny || r.Chain != receipt.FirstLink("i-1") {
		t.Errorf("it says %+v", r)
	}
}
