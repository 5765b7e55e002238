"""Who is calling, from where, and how often: tokens, web origins and request rates."""
