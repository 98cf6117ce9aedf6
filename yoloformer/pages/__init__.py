"""HTML pages and their charts. Each page is one file that needs no network and runs no script."""
