"""What a dataset of results says, for the accessor, the terminal summary and the report.

An **axis** is a dimension that was swept. A **setting** is one value of every axis but `seed`, so
it holds one cell per seed. Each cell is judged by itself, a setting takes the median or the
majority of its cells, and the sentences count settings. Nothing here imports torch or Matplotlib.
"""
