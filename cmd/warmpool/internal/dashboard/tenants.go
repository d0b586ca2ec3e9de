package dashboard

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

// One key may front thousands of subjects. `warmpool tenant usage` lists them all.
const subjectsShown = 20

type tenantsView struct {
	Days    int
	Periods []int
	Tenants []*tenantView
	// Subjects are the heaviest of All rows of usage.
	Subjects []*api.Usage
	All      int
	// Seconds sums the use of all that the viewer may see.
	Seconds float64
}

type tenantView struct {
	*api.Tenant
	Ended   int
	Seconds float64
}

func (d *Dashboard) tenants(r *http.Request, viewer *api.GetStatusResponse) (any, error) {
	v := tenantsView{Periods: []int{1, 7, 30}}
	if v.Days, _ = strconv.Atoi(cmp.Or(r.URL.Query().Get("days"), "7")); !slices.Contains(v.Periods, v.Days) {
		return nil, api.Errorf(api.ReasonInvalid, "days must be 1, 7 or 30")
	}
	tenants := []*api.Tenant{viewer.GetTenant()}
	if viewer.GetOperator() {
		all, err := d.service.ListTenants(r.Context(), &api.ListTenantsRequest{})
		if err != nil {
			return nil, err
		}
		tenants = all.GetTenants()
	}
	used, err := d.service.GetUsage(r.Context(), &api.GetUsageRequest{From: time.Now().UTC().AddDate(0, 0, 1-v.Days).Format(time.DateOnly)})
	if err != nil {
		return nil, err
	}
	byName := map[string]*tenantView{}
	for _, tenant := range tenants {
		byName[tenant.GetName()] = &tenantView{Tenant: tenant}
		v.Tenants = append(v.Tenants, byName[tenant.GetName()])
	}
	usage := used.GetUsage()
	for _, row := range usage {
		if t := byName[row.GetTenant()]; t != nil {
			t.Ended, t.Seconds, v.Seconds = t.Ended+int(row.GetLeases()), t.Seconds+row.GetLeaseSeconds(), v.Seconds+row.GetLeaseSeconds()
		}
	}
	slices.SortStableFunc(v.Tenants, func(a, b *tenantView) int { return cmp.Compare(b.Seconds, a.Seconds) })
	slices.SortStableFunc(usage, func(a, b *api.Usage) int { return cmp.Compare(b.GetLeaseSeconds(), a.GetLeaseSeconds()) })
	v.Subjects, v.All = usage[:min(len(usage), subjectsShown)], len(usage)
	return v, nil
}
