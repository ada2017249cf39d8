"""Checkpoints, loaded into a policy of the user's or rebuilt into the agent that was trained."""

from .agent import Agent
from .own_policy import load_checkpoint
from .saved import load_agent

__all__ = ["Agent", "load_agent", "load_checkpoint"]
