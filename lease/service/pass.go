package service

import (
	"context"
	"crypto/hmac"
	"encoding/base64"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

// passPrefix starts a pass: "wpd_KEY-ID.EXPIRY.MAC". A browser keeps one in place
// of a key. It needs no record, the API refuses it, and it ends with its key.
const passPrefix = "wpd_"

// IssuePass returns a pass for the holder of a key.
func (s *Service) IssuePass(ctx context.Context, lifetime time.Duration) (string, error) {
	who, err := keyHolder(ctx)
	if err != nil {
		return "", err
	}
	return s.pass(who.keyID, s.clock.Now().Add(lifetime).Unix()), nil
}

// IdentifyPass is Identify for a pass. Use the context only for methods that change nothing.
func (s *Service) IdentifyPass(ctx context.Context, pass string) (context.Context, error) {
	keyID, rest, _ := strings.Cut(strings.TrimPrefix(pass, passPrefix), ".")
	digits, _, _ := strings.Cut(rest, ".")
	expiry, _ := strconv.ParseInt(digits, 10, 64)
	name, valid := s.config.Tenants.Owner(keyID)
	if !hmac.Equal([]byte(pass), []byte(s.pass(keyID, expiry))) || !valid || s.clock.Now().Unix() >= expiry {
		return nil, api.Errorf(api.ReasonUnauthenticated, "the session has expired, or its key was rotated or revoked")
	}
	return s.actFor(ctx, caller{tenant: name, keyID: keyID})
}

func (s *Service) pass(keyID string, expiry int64) string {
	body := fmt.Sprintf("%s%s.%d.", passPrefix, keyID, expiry)
	return body + base64.RawURLEncoding.EncodeToString(s.mac([]byte(body)))
}
