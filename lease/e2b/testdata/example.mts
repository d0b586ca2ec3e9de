import { Sandbox } from "e2b";

const sandbox = await Sandbox.create({ metadata: { subject: "customer-7" }, allowInternetAccess: false });
try {
  await sandbox.files.write("sum.py", "print(sum(range(10)))");
  const result = await sandbox.commands.run("python3 sum.py");
  console.log(result.stdout.trim());
  console.log(sandbox.sandboxId);
} finally {
  await sandbox.kill();
}
