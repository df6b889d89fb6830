"""Pictures, from a user's file to the tokens that stand for them.

A picture is known by a key that comes from its content. In a message it is a mark, such as `<image 3f2a9c1d5e7b8a90>`,
so messages stay text. Among tokens it is a run of negative ids, which are made from its key. So whatever compares
messages or tokens also tells pictures apart. The `Picture` objects travel beside them, in a mapping by key.
"""
