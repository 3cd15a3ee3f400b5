# The browser that the report is opened in, and a font for it.
apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core
