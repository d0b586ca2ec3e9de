// E2B's JavaScript SDK on warmpool, serving arrivals as arrivals.py does. Arguments: the subject, then the command.

import { createInterface } from "node:readline";
import { Sandbox } from "e2b";

const [subject = "", command = ""] = process.argv.slice(2);

async function cycle(mark: (event: string) => void): Promise<void> {
  const sandbox = await Sandbox.create({ metadata: { subject } });
  try {
    mark("acquired");
    const result = await sandbox.commands.run(command);
    mark("ran");
    if (!result.stdout) throw new Error("the command printed nothing");
  } finally {
    await sandbox.kill();
  }
}

console.log("ready");
for await (const number of createInterface({ input: process.stdin })) {
  const mark = (event: string) => console.log(number, event);
  cycle(mark).then(
    () => mark("done"),
    (error: unknown) => mark(String(error).slice(0, 500).replaceAll("\n", " ")),
  );
}
