"""The `doctor` command."""


def run_command() -> None:
    """Print each component's version, and each runtime's status and remedy."""
    from ..deploy.doctor import check_runtimes, list_installed_components
    from .console import escape_control_characters, stdout_console

    for name, description in list_installed_components():
        stdout_console.print(f"{name:<30}{escape_control_characters(description) or '-'}")
    stdout_console.print()
    for name, state, next_step in check_runtimes():
        stdout_console.print(f"{name:<30}{state:<9}{escape_control_characters(next_step)}".rstrip())
