"""Code that only generated modules run. The linker copies it there, as it does the library's."""
