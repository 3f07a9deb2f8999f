"""What the command takes, by its own help, and how a text calls it."""

import re
import subprocess

_CALL = re.compile(r"(?:^|[\s(=]|bin/)(?:tensorferry|scripts/run) +([^\n|;&)#]*)")


def read_usage(command, words=()):
    """The flags of each subcommand, such as `("job", "submit")`, and at `()` the command's own."""
    text = subprocess.check_output([command, *words, "--help"], text=True)
    options, _, subcommands = text.partition("\nSubcommands:\n")
    if not subcommands:  # CLI11 2.5 and later.
        options, _, subcommands = text.partition("\nSUBCOMMANDS:\n")
    usage = {words: set(re.findall(r"(?m)^ {2,10}(?:-\w, *)?(--[\w-]+)", options))}
    for name in re.findall(r"(?m)^  ([a-z]+) ", subcommands):
        usage |= read_usage(command, (*words, name))
    return usage


def unknown_words(text, usage):
    """The subcommands and flags that `text` gives the command and that it does not have."""
    lines = re.sub(r"(?m)(^|\s)#.*", "", text.replace("\\\n", " "))
    for call in _CALL.finditer(lines):
        words, chosen = call[1].split(), ()
        while words and (*chosen, words[0]) in usage:
            chosen += (words.pop(0),)
        needs_more = any(other[:-1] == chosen for other in usage if other)
        if needs_more and words and re.fullmatch("[a-z]+", words[0]):
            yield " ".join([*chosen, words[0]])
        elif chosen or (words and words[0].startswith("--")):
            for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(words)):
                if flag not in usage[chosen]:
                    yield " ".join([*chosen, flag])
