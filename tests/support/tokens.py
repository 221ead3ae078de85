from kvtier.server.auth.tokens import parse_tokens, read_callers_file


def read_tokens(name):
    return parse_tokens(read_callers_file("tokens_file", name))
