// Usage: client PORT CHANNELS grpc|http.
//
// Stock grpc-go channels, or connections of Go's HTTP/2 client. Each makes two unary calls a second and always has a
// streaming call open. It reports as the testkit's `Clients` expects, and finishes its calls when its input ends.
package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"math/rand"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/golang/protobuf/ptypes/wrappers"
	"golang.org/x/net/http2"
	"google.golang.org/grpc"
)

const pause = 500 * time.Millisecond

// A call returns the server's name for the connection that it was made on.
type call func() (string, error)

func grpcCalls(target string) []call {
	channel, err := grpc.Dial(target, grpc.WithInsecure())
	if err != nil {
		panic(err)
	}
	unary := func() (string, error) {
		var reply wrappers.StringValue
		err := channel.Invoke(context.Background(), "/test.Where/Unary", &wrappers.StringValue{}, &reply)
		time.Sleep(pause)
		return reply.Value, err
	}
	streaming := func() (string, error) {
		kind := &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}
		stream, err := channel.NewStream(context.Background(), kind, "/test.Where/Stream")
		if err != nil {
			return "", err
		}
		var reply wrappers.StringValue
		for i := 0; i < 2; i++ {
			// A failure to send shows in what is received.
			_ = stream.SendMsg(&wrappers.StringValue{})
			if err := stream.RecvMsg(&reply); err != nil {
				return "", err
			}
			time.Sleep(pause)
		}
		_ = stream.CloseSend()
		if err := stream.RecvMsg(new(wrappers.StringValue)); err != io.EOF {
			return "", fmt.Errorf("at the end of a stream: %v", err)
		}
		return reply.Value, nil
	}
	return []call{unary, streaming}
}

// A request body that ends only after a while.
type lateEnd time.Duration

func (delay lateEnd) Read([]byte) (int, error) {
	time.Sleep(time.Duration(delay))
	return 0, io.EOF
}

func httpCalls(target string) []call {
	inTheClear := func(network, address string, _ *tls.Config) (net.Conn, error) { return net.Dial(network, address) }
	client := http.Client{Transport: &http2.Transport{AllowHTTP: true, DialTLS: inTheClear}}
	post := func(duration time.Duration) (string, error) {
		emptyMessage := func() (io.ReadCloser, error) {
			return io.NopCloser(io.MultiReader(strings.NewReader("\x00\x00\x00\x00\x00"), lateEnd(duration))), nil
		}
		body, _ := emptyMessage()
		request, _ := http.NewRequest("POST", "http://"+target+"/test.Where/Stream", body)
		request.GetBody = emptyMessage
		request.Header = http.Header{"Content-Type": {"application/grpc"}, "Te": {"trailers"}}
		response, err := client.Do(request)
		if err != nil {
			return "", err
		}
		defer response.Body.Close()
		reply, err := io.ReadAll(response.Body)
		if err != nil {
			return "", err
		}
		return string(reply[7:]), nil
	}
	return []call{func() (string, error) { return post(pause) }, func() (string, error) { return post(2 * pause) }}
}

func main() {
	count, _ := strconv.Atoi(os.Args[2])
	open := map[string]func(string) []call{"grpc": grpcCalls, "http": httpCalls}[os.Args[3]]
	var stopping atomic.Bool
	var succeeded atomic.Int64
	var running sync.WaitGroup
	repeat := func(client int, seen *sync.Map, next call) {
		defer running.Done()
		time.Sleep(time.Duration(rand.Int63n(int64(pause))))
		for !stopping.Load() {
			connection, err := next()
			if err != nil {
				fmt.Printf("failed %d %q\n", client, err.Error())
				time.Sleep(pause)
				continue
			}
			succeeded.Add(1)
			if _, isKnown := seen.LoadOrStore(connection, true); !isKnown {
				fmt.Println("connected", client, strings.Fields(connection)[0])
			}
		}
	}
	for client := 0; client < count; client++ {
		seen := new(sync.Map)
		for _, next := range open("127.0.0.1:" + os.Args[1]) {
			running.Add(1)
			go repeat(client, seen, next)
		}
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
	stopping.Store(true)
	running.Wait()
	fmt.Println("succeeded", succeeded.Load())
}
