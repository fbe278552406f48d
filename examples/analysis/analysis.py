"""Reads cities.csv and writes chart.png. The populations are rounded, in millions."""

import pandas as pd

cities = pd.read_csv("cities.csv")
by_continent = cities.groupby("continent")["population"].sum().sort_values()
print(by_continent.to_string())

axes = by_continent.plot.barh(xlabel="Millions in the listed cities", ylabel="")
axes.figure.savefig("chart.png", bbox_inches="tight")
