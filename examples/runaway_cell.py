"""A five-cell pandas analysis that survives a runaway cell. It needs pandas and matplotlib."""

from pathlib import Path

from fumehood import Sandbox

with Sandbox(timeout=60) as sandbox:
    sandbox.upload(Path(__file__).parent / "analysis/cities.csv", "cities.csv")

    sandbox.execute("import pandas as pd\ncities = pd.read_csv('cities.csv')")
    sandbox.execute("totals = cities.groupby('continent')['population'].sum()")

    # A loop in C, which no interrupt can stop, after spoiling a variable.
    runaway = sandbox.execute("totals = None\nsum(range(10**12))", timeout=1)
    print(f"limit: {runaway.limit}, state: {runaway.state}")

    print("largest:", sandbox.execute("totals.idxmax()").return_value)
    chart = sandbox.execute("totals.plot.barh();")
    print("chart:", *chart.results[0])
