"""The built-ins that a workflow can name, as "module:factory". Reading it imports no torch."""

ENVIRONMENTS: dict[str, str] = {
    "lqr": "gradsweep.tasks.environments.lqr:LQR",
    "pendulum": "gradsweep.tasks.environments.pendulum:Pendulum",
    "cartpole": "gradsweep.tasks.environments.cartpole:CartPole",
    "double_pendulum": "gradsweep.tasks.environments.double_pendulum:DoublePendulum",
    "pushing": "gradsweep.tasks.environments.pushing:Pushing",
    "hopper": "gradsweep.tasks.environments.hopper:Hopper",
    "planar_hopper": "gradsweep.tasks.environments.robots.planar_hopper:PlanarHopper",
    "cheetah": "gradsweep.tasks.environments.robots.cheetah:Cheetah",
    "ant": "gradsweep.tasks.environments.robots.ant:Ant",
    "heaviside": "gradsweep.tasks.environments.heaviside:Heaviside",
    "ball_wall": "gradsweep.tasks.environments.ball_wall:BallWall",
    "pivot": "gradsweep.tasks.environments.pivot:Pivot",
    "balance": "gradsweep.tasks.environments.balance:Balance",
    "routing": "gradsweep.tasks.routing:Routing",
    "gymnasium": "gradsweep.tasks.adapters.gymnasium_env:make",
    "brax": "gradsweep.tasks.adapters.brax_envs:brax",
    "playground": "gradsweep.tasks.adapters.brax_envs:playground",
}

SAVED = "saved"  # The policy or value function that a trainer's checkpoint holds

POLICIES: dict[str, str] = {
    "mlp": "gradsweep.tasks.policies:MLP",
    "linear": "gradsweep.tasks.policies:Linear",
    "open_loop": "gradsweep.tasks.policies:OpenLoop",
    "categorical": "gradsweep.tasks.policies:CategoricalMLP",
    "edge_scores": "gradsweep.tasks.routing:EdgeScores",
    "edge_network": "gradsweep.tasks.routing:EdgeNetwork",
    "mineral": "gradsweep.tasks.actors:MineralActor",
    "brax": "gradsweep.tasks.checkpoints.brax:load_brax_policy",
    SAVED: "gradsweep.tasks.checkpoints.saved:saved_policy",
}

VALUES: dict[str, str] = {SAVED: "gradsweep.tasks.checkpoints.saved:saved_value"}

OPTIMIZERS: dict[str, str] = {
    "auto_adam": "gradsweep.tasks.optimizers:AutoAdam",
    "curvature_sgd": "gradsweep.tasks.optimizers:CurvatureSGD",
    "rmsprop": "gradsweep.tasks.optimizers:RMSProp",
}
