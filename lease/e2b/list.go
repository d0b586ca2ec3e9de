package e2b

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service"
)

// maxPage bounds a reply, as on E2B. The next token leads to the rest.
const maxPage = 100

func integer(r *http.Request, name string, otherwise int64) (int64, error) {
	text := r.URL.Query().Get(name)
	if text == "" {
		return otherwise, nil
	}
	number, err := strconv.ParseInt(text, 10, 64)
	if err != nil || number < 0 {
		return 0, invalid("%s: %.40q is not a whole number", name, text)
	}
	return number, nil
}

// labelsOf reads a nested query, whose keys and values are escaped once more.
func labelsOf(metadata string) (map[string]string, error) {
	pairs, err := url.ParseQuery(metadata)
	labels := map[string]string{}
	for key := range pairs {
		name, nameErr := url.PathUnescape(key)
		value, valueErr := url.PathUnescape(pairs.Get(key))
		labels[name], err = value, cmp.Or(err, nameErr, valueErr)
	}
	if err != nil {
		return nil, invalid("metadata: %v", err)
	}
	return labels, nil
}

// list shows a tenant's own leases, even to the operator: a script that kills all it lists must not reach others'.
func (f front) list(w http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	limit, limitErr := integer(r, "limit", maxPage)
	labels, err := labelsOf(query.Get("metadata"))
	if err := cmp.Or(accept(r, "limit", "metadata", "startedAfter", "state", "template", "order", "nextToken"), limitErr, err); err != nil {
		return err
	}
	if order := query.Get("order"); order != "" && order != "asc" && order != "desc" {
		return invalid("order: %.40q is neither asc nor desc", order)
	}
	var after time.Time
	if text := query.Get("startedAfter"); text != "" && after.UnmarshalText([]byte(text)) != nil {
		return invalid("startedAfter: %.40q is not a time such as 2030-01-02T15:04:05Z", text)
	}
	if states := strings.Join(query["state"], ","); states != "" && !slices.Contains(strings.Split(states, ","), "running") {
		return reply(w, http.StatusOK, []info{})
	}
	request := &api.ListLeasesRequest{Tenant: service.TenantOf(r.Context()), State: api.StateActive, Labels: labels}
	if query.Get("template") != "" {
		request.Template = f.template(query.Get("template"))
	}
	// The service lists newest first. Oldest first is then the end of all that is newer than the token.
	oldestFirst, newerThan, found := query.Get("order") == "asc", "", []info{}
	if oldestFirst {
		newerThan = query.Get("nextToken")
	} else {
		request.PageToken = query.Get("nextToken")
	}
	size := int(min(cmp.Or(limit, maxPage), maxPage))
	for more := true; more; more = request.GetPageToken() != "" && (oldestFirst || len(found) <= size) {
		page, err := f.svc.ListLeases(r.Context(), request)
		if err != nil {
			return err
		}
		for _, lease := range page.GetLeases() {
			if lease.GetId() > newerThan && !lease.GetAcquiredAt().AsTime().Before(after) {
				found = append(found, infoOf(lease))
			}
		}
		if oldestFirst {
			found = slices.Delete(found, 0, max(0, len(found)-size-1))
		}
		request.PageToken = page.GetNextPageToken()
	}
	if oldestFirst {
		slices.Reverse(found)
	}
	if len(found) > size {
		found = found[:size]
		w.Header().Set("X-Next-Token", found[size-1].SandboxID)
	}
	return reply(w, http.StatusOK, found)
}
