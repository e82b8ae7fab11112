"""Warm-up: its schedule, and what it adapts between windows."""

from srmc.adaptation.base import Adaptation, Window, WindowResult

__all__ = ["Adaptation", "Window", "WindowResult"]
