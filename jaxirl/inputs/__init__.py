"""The input layer: whatever users hold becomes checked arrays in one order. The solvers never see a label."""
