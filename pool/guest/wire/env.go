package wire

import "strings"

// MergeEnv joins lists of NAME=value. A later value replaces an earlier one in its place.
func MergeEnv(lists ...[]string) []string {
	var merged []string
	places := map[string]int{}
	for _, list := range lists {
		for _, variable := range list {
			name, _, _ := strings.Cut(variable, "=")
			if at, ok := places[name]; ok {
				merged[at] = variable
				continue
			}
			places[name] = len(merged)
			merged = append(merged, variable)
		}
	}
	return merged
}
