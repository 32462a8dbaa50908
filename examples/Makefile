# The programs of the manual's examples.
CFLAGS = -O2 -g -Wall -Wextra -Werror

all: service dot app app-fixed

app: app.o kernels.o
app-fixed: app.o kernels-fixed.o
	$(CC) -o $@ $^

kernels.o: CFLAGS += -mavx2
kernels-fixed.o: kernels.c
	$(CC) $(CFLAGS) -mavx2 -DFIXED -c -o $@ $<
