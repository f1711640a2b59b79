"""Reads the shader files, and turns them into what each compiler takes."""
