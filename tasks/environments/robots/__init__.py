"""The robots on which SHAC was published, in plain torch.

`links` describes a robot, `dynamics` gives its mass matrix and forces, and `robot` integrates them.
Each of the other files holds one robot and its task.
"""
