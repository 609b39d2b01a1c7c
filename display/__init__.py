"""What results are shown with: rows, tables and plots, for the terminal, Markdown and notebooks."""
