package wire

// MaxRemembered is how many labelled commands the agent lists after they have ended.
const MaxRemembered = 256

// Commands asks for a Command, with only Exec set, for each labelled one, and then Done.
type Commands struct{}

func (*Commands) Tag() Tag      { return TagCommands }
func (*Commands) fields(*codec) {}

// Resume takes over a labelled command whose session has ended. The agent
// answers Command, then the output from Start on, then Exit. Data sent to it
// is standard input. Until then the command waits when its pipes are full.
type Resume struct{ Exec int }

func (*Resume) Tag() Tag          { return TagResume }
func (m *Resume) fields(c *codec) { number(c, &m.Exec) }

// Command is where a labelled command stands.
type Command struct {
	Exec, PID int
	Label     []byte
	// Start and End bound the output that is sent again. One offset counts both streams.
	Start, End int64
	// Input counts the bytes of standard input that arrived, and InputClosed is whether its end did.
	Input              int64
	InputClosed, Ended bool
}

func (*Command) Tag() Tag { return TagCommand }

func (m *Command) fields(c *codec) {
	number(c, &m.Exec)
	number(c, &m.PID)
	blob(c, &m.Label)
	number(c, &m.Start)
	number(c, &m.End)
	number(c, &m.Input)
	flag(c, &m.InputClosed)
	flag(c, &m.Ended)
	if m.Start < 0 || m.End < m.Start || m.Input < 0 {
		c.bad = true
	}
}

// Relabel replaces a running command's label.
type Relabel struct {
	Exec  int
	Label []byte
}

func (*Relabel) Tag() Tag { return TagRelabel }

func (m *Relabel) fields(c *codec) {
	number(c, &m.Exec)
	blob(c, &m.Label)
}

// Severed reports whether the stream was still open when its session ended.
func (s *Stream) Severed() bool {
	s.session.mu.Lock()
	defer s.session.mu.Unlock()
	return s.session.err != nil && s.session.streams[s.id] == s
}

// Arrived counts the bytes of data that have come, read or not, and says whether the peer has ended them.
func (s *Stream) Arrived() (bytes int64, closed bool) {
	s.session.mu.Lock()
	defer s.session.mu.Unlock()
	return s.arrived, s.peerClosed
}
