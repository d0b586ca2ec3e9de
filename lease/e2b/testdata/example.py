from e2b import Sandbox

with Sandbox.create(metadata={"subject": "customer-7"}, allow_internet_access=False) as sandbox:
    sandbox.files.write("sum.py", "print(sum(range(10)))")
    print(sandbox.commands.run("python3 sum.py").stdout, end="")
    print(sandbox.sandbox_id)
