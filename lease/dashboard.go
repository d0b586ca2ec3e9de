package lease

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
)

// DashboardLink returns a link that opens the service's dashboard as this client's
// tenant. It works once, within five minutes, and does not hold the key.
func (c *Client) DashboardLink(ctx context.Context) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url+"/dashboard/ticket", nil)
	if err != nil {
		return "", err
	}
	response, err := c.send(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	var reply struct {
		Ticket string `json:"ticket"`
	}
	if err := json.NewDecoder(response.Body).Decode(&reply); err != nil {
		return "", fmt.Errorf("%s did not answer with a ticket: %w", c.url, err)
	}
	// A browser sends a fragment to no server, so no log has it.
	return c.url + "/#ticket=" + reply.Ticket, nil
}
