"""Stored forms: the root model's schema, and the files of Huawei's Graph Engine."""
