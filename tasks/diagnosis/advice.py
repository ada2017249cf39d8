"""What a warning about a bad gradient tells its reader to do next."""

from ..spec.settings import Settings

# With these, `diagnose` meets the trajectories that `analyze` met.
_SAME_BATCH = (
    *("horizon", "trajectories", "block", "seed", "sigma", "discount"),
    *("reward_scale", "squash", "start", "warmup"),
)


def advice(settings: Settings, has_value: bool = False) -> str:
    if settings.diagnose:
        return "the diagnosis gives the cause, if it found one"
    arguments = ["env", "policy", *["value=value"] * has_value]
    for name in _SAME_BATCH:
        if (given := getattr(settings, name)) != Settings.model_fields[name].default:
            arguments.append(f"{name}={given!r}")
    call = f"gradsweep.diagnose({', '.join(arguments)})"
    return f"to find the cause, call {call}, or set `diagnose: true` in a workflow"
