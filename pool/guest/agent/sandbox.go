package agent

import "errors"

func startSandbox() (platform, error) { return nil, errors.New("no sandbox") }
