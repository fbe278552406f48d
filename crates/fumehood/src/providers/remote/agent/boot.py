# Reads the agent's modules from the first frame, and starts it.
import os
import sys

if sys.hexversion < 0x03090000:
    sys.exit("it takes Python 3.9 or later, and this is " + sys.version.split()[0])


def read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit(1)
    return data


parts = read(int.from_bytes(read(13)[9:], "little")).decode().split("\0")
sys.modules["agent"] = type(sys)("agent")
for name, source in zip(parts[::2], parts[1::2]):
    module = sys.modules[name] = type(sys)(name)
    module.__package__ = "agent"
    exec(compile(source, name, "exec"), vars(module))
module.main()
