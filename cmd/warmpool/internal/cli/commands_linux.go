package cli

// hostCommands lists what starts guests on this machine. Name a new one in commands_other.go too.
type hostCommands struct {
}
